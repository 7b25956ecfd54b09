#!/usr/bin/env bash
# Every test that uses the GPU, then the benchmark. The time limits add up to less than ten minutes.
# Runs from the checkout, so Moiety need not be installed. Needs pytest, pytest-xdist and hypothesis.
set -u
cd "$(dirname "$0")/.." || exit
export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 TRITON_INTERPRET=0
python=${PYTHON:-python}

# Without a card the tests would pass by skipping.
"$python" -c 'import sys, torch, triton
if not torch.cuda.is_available(): sys.exit("This check needs an NVIDIA GPU, and torch sees none.")
print(torch.cuda.get_device_name(), torch.cuda.get_device_capability(), torch.__version__, triton.__version__)' || exit

failed=()
step() {
    local name=$1 seconds=$2
    shift 2
    echo "== $name"
    timeout --kill-after=3 "$seconds" "$python" "$@" || failed+=("$name")
}

# Most of the tests' time goes to compiling, which each worker does on a core of its own.
OMP_NUM_THREADS=1 step tests 270 -m pytest tests/kernels -k "triton or grouped_mm or gpu" -q -rfEs --tb=short \
    --ignore tests/kernels/gpu/test_compile.py -n auto --maxprocesses 12

bench=(-m moiety bench --device cuda --seconds 0.5)
step "Qwen3-30B" 130 "${bench[@]}" --shape qwen3-30b --tokens 1 --tokens 16 --tokens 64 --tokens 32768
step "fine-grained experts" 60 "${bench[@]}" --routing even --shape 1536,256,128,8 --tokens 24576
step "wide layers" 100 "${bench[@]}" --routing even --shape 4096,512,128,8 --shape 4096,1024,128,8 --tokens 32768

if ((${#failed[@]})); then
    printf 'Failed or out of time: %s\n' "${failed[@]}" >&2
    exit 1
fi
echo "All passed."
