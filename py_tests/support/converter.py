"""Runs llama.cpp's converter on models that have no tokenizer: `converter.py SOURCE FOLDER...`.

It is a program of its own, since the converter needs its own version of the `gguf` package.
"""

import runpy
import sys

source, *folders = sys.argv[1:]
sys.path[:1] = [source, f"{source}/gguf-py"]

from conversion import base  # noqa: E402

prepare = base.TextModel.prepare_metadata


def prepare_without_vocabulary(model, vocab_only):
    model.set_vocab = model._set_vocab_none
    prepare(model, vocab_only)
    model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])  # llama.cpp needs it.


base.TextModel.prepare_metadata = prepare_without_vocabulary
for folder in folders:
    sys.argv[1:] = [folder, "--outtype", "f32", "--outfile", f"{folder}.gguf"]
    runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
