from stereosr_kernels.precision import tf32
from tests.support.accuracy import TF32_SLACK, check_against_float64
from tests.support.cases import every_op, small_case
from tests.support.devices import gpu_kernels


@gpu_kernels
@every_op
def test_matches_float64(device, name):
    with tf32(True):
        check_against_float64(*small_case(name, (2, 48, 2, 9)), device, slack=TF32_SLACK)
