from ._shapes import Boolean as Boolean
from ._shapes import Ellipse as Ellipse
from ._shapes import Polygon as Polygon
from ._shapes import Quadrant as Quadrant
from ._shapes import Rectangle as Rectangle
