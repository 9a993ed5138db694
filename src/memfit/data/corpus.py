# TEMP forwarder
from memfit.data.batches import Examples as Examples
from memfit.data.batches import Extent as Extent
from memfit.data.preparing import Corpus as Corpus
from memfit.data.records import Progress as Progress
