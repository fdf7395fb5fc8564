"""`opkiln generate` on SmolLM2-135M-Instruct, which is downloaded and converted once."""

import argparse
import os
import sys
from pathlib import Path

from tools.convert import DEMO_MODEL, Type, convert_pretrained

ROOT = Path(__file__).resolve().parents[1]
FILE = ROOT / "build" / "models" / "SmolLM2-135M-Instruct-Q8_0.gguf"


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--model", default=str(FILE))
    options, rest = parser.parse_known_args()
    # A repository or a folder of transformers runs there, with our sampler.
    if not options.model.endswith(".gguf") and ":" not in options.model:
        os.execv(
            sys.executable, [sys.executable, str(ROOT / "examples/generate.py"), *sys.argv[1:]]
        )

    if options.model == str(FILE) and not FILE.exists() and not {"-h", "--help"} & set(rest):
        print(
            f"Downloading {DEMO_MODEL} (270 MB) and converting it to GGUF, once.", file=sys.stderr
        )
        FILE.parent.mkdir(parents=True, exist_ok=True)
        try:
            convert_pretrained(DEMO_MODEL, FILE, Type.Q8_0)
        except OSError as error:
            sys.exit(f"Cannot fetch {DEMO_MODEL}: {str(error).splitlines()[0]}")
    prompt = ["--prompt", "In two sentences, what is a kiln for?"]  # A later --prompt replaces it.
    os.execv(
        sys.executable, [sys.executable, "-m", "opkiln", "generate", options.model, *prompt, *rest]
    )


if __name__ == "__main__":
    main()
