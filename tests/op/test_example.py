import torch

from examples.per_sample_gradients import main
from tests.platforms import needs_compiler


@needs_compiler
def test_example_recovers_the_modes():
    fitted, true = main()
    torch.testing.assert_close(fitted, true, rtol=0.01, atol=0)
