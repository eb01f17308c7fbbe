"""The built-in scale rules, by name. `docs/quantising.md` gives their formulas."""

from mxjax._src.quantize.rules.binades import Ceil, Even, Floor, RoundedUp
from mxjax._src.quantize.rules.four_over_six import FourOverSix
from mxjax._src.quantize.rules.ms_eden import MsEden
from mxjax._src.quantize.rules.nearest import Nearest
from mxjax._src.quantize.rules.quest import Quest
from mxjax._src.quantize.rules.rule import ScaleRule
from mxjax._src.quantize.rules.search import Search
from mxjax._src.quantize.rules.unit import Unit

SCALE_RULES: dict[str, ScaleRule] = {
    "floor": Floor(),
    "ceil": Ceil(),
    "even": Even(),
    "rceil": RoundedUp(),
    "nearest": Nearest(),
    "four_over_six": FourOverSix(),
    "search": Search(),
    "quest": Quest(),
    "quest_nearest": Quest(nearest=True),
    "ms_eden": MsEden(),
    "unit": Unit(),
}
