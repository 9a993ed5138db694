# TEMP forwarder
from memfit.savers.attention_kernel import drop_padding_mask as apply  # noqa: F401
