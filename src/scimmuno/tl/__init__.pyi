from ._daseq import daseq as daseq
from ._daseq_markers import daseq_markers as daseq_markers
from ._daseq_regions import daseq_regions as daseq_regions
from ._differential_state import differential_state as differential_state
