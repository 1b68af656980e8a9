from scimmuno._data.accessors import Data
from scimmuno.pl._common.style import DOWN_COLOR, NEUTRAL_COLOR, UP_COLOR, get_stored_colors


def get_call_colors(data: Data, key: str) -> dict[str, str]:
    """Return the colors of ``up``, ``down`` and ``none``: those stored for the calls, else those of the two groups."""
    result = data.uns[key]
    colors = {"up": UP_COLOR, "down": DOWN_COLOR, "none": NEUTRAL_COLOR}
    condition = result["samples"]["condition"]
    if condition.dtype == "category" and len(condition.cat.categories) == 2 and "table" not in result:
        groups = get_stored_colors(data, result["params"].get("condition_key"))
        colors |= {
            direction: groups[name]
            for direction, name in zip(("down", "up"), condition.cat.categories, strict=True)
            if name in groups
        }
    return colors | get_stored_colors(data, f"{key}_call")
