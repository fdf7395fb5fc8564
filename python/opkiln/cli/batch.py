"""`opkiln generate --batch`: a JSON request on each line in, and a result on each line out.

A result carries a digest of all that it depends on. So a rerun knows which lines are done, and
never takes the results of another input, model or setting for its own.
"""

import argparse
import dataclasses
import fcntl
import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from opkiln import llm
from opkiln._hub import local_path
from opkiln.cli import settings
from opkiln.cli.model import Model, acceptance, as_text, report

_SETTINGS = {field.name for field in dataclasses.fields(llm.Request)} - {
    "prompt",
    "mask",
    "adapter",
}
_FIELDS = _SETTINGS | {"id", "prompt", "messages"}
_START = b'{"line": '  # of every result


def _read(path: Path) -> dict[int, dict[str, Any]]:
    """By the numbers of their lines."""
    records = {}
    for number, line in enumerate(as_text(path.read_bytes(), str(path)).split("\n"), 1):
        if line.strip():
            with _naming(path, number):
                records[number] = _parse(line)
    if not records:
        raise ValueError(f"{path} has no requests")
    return records


@contextmanager
def _naming(path: Path, number: int) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:
        cause = str(error).removeprefix("opkiln.llm.encode_chat: ").removeprefix("opkiln ")
        raise ValueError(f"{path}, line {number}: {cause}") from None


def _parse(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
        json.dumps(record, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error.msg} at column {error.colno}") from None
    except UnicodeEncodeError:
        raise ValueError("it has half of a surrogate pair, which is not text") from None
    if not isinstance(record, dict) or ("prompt" in record) == ("messages" in record):
        raise ValueError('it must be an object with either "prompt" or "messages"')
    if unknown := record.keys() - _FIELDS:
        raise ValueError(f"{min(unknown)!r} is no field; there are {', '.join(sorted(_FIELDS))}")
    for name, value in record.items():
        if (name, value) != ("max_tokens", 0):
            settings.check_range(name, value, name)
    return record


def _request_of(record: dict[str, Any], model: Model, is_raw: bool, **values: Any) -> llm.Request:
    values |= {name: record[name] for name in _SETTINGS if record.get(name) is not None}
    if isinstance(bias := values.get("logit_bias"), dict):  # JSON's keys are strings.
        values["logit_bias"] = {int(k) if k.isdecimal() else k: v for k, v in bias.items()}
    prompt: Any = record.get("prompt")
    if "messages" in record:
        if not isinstance(record["messages"], list) or not record["messages"]:
            raise ValueError('"messages" must be a list of at least one message')
        prompt = model.with_system(record["messages"])
    elif isinstance(prompt, str):
        prompt = model.prompt_of(prompt, is_raw)
    return llm.Request(prompt, **values)


def _identity(name: str | Path | None) -> list[str]:
    """Of a model's or an adapter's files, by their sizes and last bytes, wherever they lie."""
    if name is None:
        return []
    path, marks = local_path(name), []
    for file in sorted(path.glob("adapter_*")) if path.is_dir() else [path]:
        with file.open("rb") as opened:
            size = opened.seek(0, os.SEEK_END)
            opened.seek(max(size - 2**20, 0))
            marks.append(f"{size} {hashlib.sha256(opened.read()).hexdigest()}")
    return marks


def _done(output: IO[bytes], path: Path, digests: dict[int, str]) -> dict[int, bool]:
    """The lines that have results, and whether each failed. Half a last result is cut off."""
    output.seek(0)
    done, size = {}, 0
    for place, line in enumerate(output, 1):
        if not line.endswith(b"\n") and _START.startswith(line[: len(_START)]):
            try:
                json.loads(line)
            except ValueError:
                output.truncate(size)
                break
        size += len(line)
        if not line.strip():
            continue
        try:
            result = json.loads(line)
            is_ours = digests[result["line"]] == result["digest"]
            done[result["line"]] = any(choice.get("error") for choice in result["choices"])
        except (ValueError, TypeError, KeyError):
            is_ours = False
        if not is_ours:
            raise ValueError(
                f"{path}, line {place}: it is no result of this input, model and settings;"
                " remove that line or the file, or name another --output"
            )
        if not line.endswith(b"\n"):
            output.write(b"\n")
    return done


def _choice_of(result: llm.Result, with_ids: bool) -> dict[str, Any]:
    choice = {"text": result.text, "finish": result.finish, "tokens": len(result.tokens)}
    extras = {
        "ids": with_ids and result.tokens,
        "reasoning": result.reasoning,
        "error": result.error,
        "logprobs": result.logprobs,
        "top_logprobs": any(result.top_logprobs) and result.top_logprobs,
    }
    return choice | {name: value for name, value in extras.items() if value}


def run(options: argparse.Namespace) -> None:
    source = Path(options.batch).expanduser()
    target = Path(options.output or source.with_suffix(".out.jsonl")).expanduser()
    records, model = _read(source), Model(options)
    values = settings.resolve(options, model.file)
    job = [
        _identity(model.file.path),
        _identity(options.adapter),
        options.system,
        options.raw,
        values,
        *[options.cache_dtype] * bool(options.cache_dtype),
    ]
    digests = {
        number: hashlib.sha256(json.dumps([job, record], sort_keys=True).encode()).hexdigest()[:16]
        for number, record in records.items()
    }
    engine, adapter = model.load()
    requests = {}
    for number, record in records.items():
        with _naming(source, number):
            seed = None if options.seed is None else options.seed + number
            own = values | {"seed": seed, "adapter": adapter}
            request = _request_of(record, model, options.raw, **own)
            requests[number] = dataclasses.replace(
                request, prompt=engine.encode(request), template_options=None
            )
            engine.cancel(engine.add(requests[number]))  # Every line is checked before any runs.

    with target.open("a+b") as output:
        try:
            fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"another run is writing {target}") from None
        done = _done(output, target, digests)
        left = [number for number in records if number not in done]
        start, count, stats = time.perf_counter(), 0, engine.stats
        for samples in engine.as_completed([requests[number] for number in left]):
            number = left[samples[0].request]
            result = {"line": number, **{k: v for k, v in records[number].items() if k == "id"}}
            result["choices"] = [_choice_of(sample, options.ids) for sample in samples]
            if scores := samples[0].prompt_logprobs:
                result["prompt_logprobs"] = scores
            result |= {"prompt_tokens": len(samples[0].prompt), "digest": digests[number]}
            output.write(json.dumps(result, ensure_ascii=False).encode() + b"\n")
            output.flush()
            done[number] = any(sample.error for sample in samples)
            count += sum(len(sample.tokens) for sample in samples)

    before = f", after {len(records) - len(left)} from before" if len(left) < len(records) else ""
    rate = count / (time.perf_counter() - start)
    speed = f"{count} tokens, {rate:.1f} tokens/s{acceptance(engine, stats)}"
    report(f"{len(left)} results written to {target}{before}; {speed}")
    if failed := sorted(number for number, has_failed in done.items() if has_failed):
        raise ValueError(
            f"{len(failed)} requests have an error in their result, from line {failed[0]}"
        )
