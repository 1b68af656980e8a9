from ._maw_distances import maw_distances as maw_distances
from ._maw_explanation import maw_explanation as maw_explanation
from ._maw_explanation import maw_plan as maw_plan
from ._mixture import maw_barycenter as maw_barycenter
from ._mixture import mixture as mixture
from ._pseudobulk import pseudobulk as pseudobulk
from ._sample_adata import sample_adata as sample_adata
from ._samples import samples as samples
