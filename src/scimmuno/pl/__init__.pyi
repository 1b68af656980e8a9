from ._daseq_effects import daseq_effects as daseq_effects
from ._daseq_embedding import daseq as daseq
from ._daseq_embedding import daseq_embedding as daseq_embedding
from ._daseq_markers import daseq_markers as daseq_markers
from ._daseq_null import daseq_null as daseq_null
from ._daseq_shares import daseq_shares as daseq_shares
from ._differential_state import differential_state as differential_state
