"""A few hundred texts on which tokenizers tend to differ."""
# ruff: noqa: RUF001

import random
from pathlib import Path

PROSE = [
    "The kiln's door wasn't open; they'll say I'D KNOWN, and we've SHE'S y'all o'clock.",
    "Le four refroidit jusqu'à demain : « déjà-vu », n'est-ce pas ? Œuvre, cœur, naïve.",
    "Die Töpferscheibe größer drehen, weiß Jürgen. Straße, ÄÖÜ.",
    "¿Cuántos años tiene el horno? ¡Mañana veremos la cerámica!",
    "Việc nung gốm cần nhiều giờ và rất nhiều củi khô.",
    "İstanbul'daki çömlekçi fırını ağır ağır ısıttı.",
    "Печь остывает всю ночь, а утром мы достаём горшки. Їжак і ґанок.",
    "Ο φούρνος κρυώνει όλη τη νύχτα. ΣΟΦΌΣ.",
    "يبرد الفرن طوال الليل، ونُخرِج الأواني صباحًا ١٢٣.",
    "התנור מתקרר כל הלילה, וּבַבֹּקֶר פותחים אותו.",
    "भट्ठी रात भर ठंडी होती है और सुबह हम बर्तन निकालते हैं। १२३",
    "சூளை இரவு முழுவதும் குளிர்கிறது. ভাটি সারা রাত ঠান্ডা হয়।",
    "เตาเผาเย็นลงตลอดทั้งคืน แล้วเราก็เปิดในตอนเช้า",
    "窑炉整夜冷却，早上我们取出陶器。一共１２３件！",
    "窯は一晩かけて冷え、朝にカップを取り出します。ﾊﾝｶｸ",
    "가마는 밤새 식고, 아침에 그릇을 꺼냅니다.",
    "🔥🏺 👩‍👩‍👧‍👦 🇫🇷 ✅ 𝒌𝒊𝒍𝒏 ∑x² ≤ ½ → ∞ ™ 𓀀",
]
NUMBERS = [
    "Total:\n\n1. one",
    "3.14159265358979 -0.5e-10 0xDEADBEEF 1,234,567.89 $1200 50% 2026-12-29T06:09:22Z",
    *("7" * length for length in range(1, 12)),
    "v1.2.3 a1b22c333d4444 192.168.0.1 +1 (555) 010-0199 Ⅻ ² ٣",
]
SPACES = [
    *(" " * length for length in (1, 2, 3, 4, 7, 15, 16, 17, 18, 31, 32, 33, 50, 130)),
    *(
        f"a{gap}b{gap}"
        for gap in ("  ", " " * 21, "\t", "\t\t ", "\r\n", " \n ", "\u00a0", "\u3000")
    ),
    *("\n" * length + "word" for length in (1, 2, 3, 9, 40)),
    " leading",
    "trailing ",
    "a\n\n\n   \n\t\n  b",
    "=" * 70 + "\n" + "-" * 33 + "\n/// ***\n...." + "!" * 9,
    "https://example.com/a_b/c.html?x=1&y=%20#z user@example.com C:\\Temp\\a.txt",
    "CamelCaseName HTTPServer snake_case ALLCAPS iPhone McDonald's",
]


def varied_texts():
    code = Path(random.__file__).read_text()
    parts = PROSE + NUMBERS + SPACES
    draw = random.Random(0)

    def cut(text, longest):
        start = draw.randrange(len(text))
        return text[start : start + draw.randint(1, longest)]

    excerpts = [cut(code, 300) for _ in range(80)]
    mixtures = ["".join(cut(draw.choice(parts), 25) for _ in range(6)) for _ in range(250)]
    return parts + excerpts + mixtures
