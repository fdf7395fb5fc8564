"""opkiln's sampler as a logits processor."""

import transformers
from torch import Tensor

from opkiln.sampling import filter_logits


class FilterLogits(transformers.LogitsProcessor):  # type: ignore[misc]
    """Temperature, top-k, top-p and min-p in one kernel, with the settings of `filter_logits`.

    For a model that is not from `from_gguf`, give `generate` top_k=0 beside it, or transformers
    applies its own top-k of 50 afterwards.
    """

    def __init__(
        self,
        temperature: Tensor | float | None = None,
        top_k: Tensor | int | None = None,
        top_p: Tensor | float | None = None,
        min_p: Tensor | float | None = None,
    ) -> None:
        self.settings = (temperature, top_k, top_p, min_p)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return filter_logits(scores.detach(), *self.settings)
