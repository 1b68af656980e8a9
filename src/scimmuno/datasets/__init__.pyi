from ._covid_cite import covid_cite as covid_cite
from ._krieg import krieg as krieg
from ._krieg import krieg_files as krieg_files
from ._melanoma import melanoma as melanoma
from ._simulate import simulate_cohort as simulate_cohort
from ._simulate_images import simulate_images as simulate_images
