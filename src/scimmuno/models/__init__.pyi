from ._moetm import MoETM as MoETM
from ._outcome import OutcomeModel as OutcomeModel
