"""What a model's tokens cost: the user's own prices, or else those of genai-prices."""

import contextlib
import math
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType

from fiamme.protocols.errors import UsageError

from .chat import Usage

PriceList = Mapping[str, Mapping[str, float]]
_EXAMPLE = '{"input": 3.0, "output": 15.0}'


class Prices:
    def __init__(self, own: PriceList | None) -> None:
        if own is not None and not (isinstance(own, Mapping) and all(map(_is_price, own.values()))):
            raise UsageError(
                "prices= takes each model's price for a million tokens, "
                f'such as prices={{"my-model": {_EXAMPLE}}}'
            )
        self._own = dict(own or {})
        self._published: ModuleType | None = None
        with contextlib.suppress(ImportError):
            self._published = import_module("genai_prices")

    def cost(self, usage: Usage, url: str | None, *models: str | None) -> float | None:
        """By the first of a model's names that has a price. None if none has."""
        names = list(filter(None, models))
        for name in names:
            if price := self._own.get(name):
                return (usage.input * price["input"] + usage.output * price["output"]) / 1e6
        if published := self._published:
            tokens = published.Usage(
                input_tokens=usage.input,
                output_tokens=usage.output,
                cache_read_tokens=usage.cache_read,
                cache_write_tokens=usage.cache_write,
            )
            for name in names:
                for provider in dict.fromkeys([url, None]):
                    with contextlib.suppress(LookupError, ValueError):
                        price = published.calc_price(tokens, name, provider_api_url=provider)
                        return float(price.total_price)
        return None

    def unknown(self, model: str) -> UsageError:
        extra = "" if self._published else ", or install Fiamme with the extra `llm`"
        return UsageError(
            f"the model {model!r} has no known price, so the cost budget could not stop it; "
            f"give its price for a million tokens, as in prices={{{model!r}: {_EXAMPLE}}}{extra}"
        )


def _is_price(price: object) -> bool:
    return (
        isinstance(price, Mapping)
        and set(price) == {"input", "output"}
        and all(isinstance(n, int | float) and 0 <= n < math.inf for n in price.values())
    )
