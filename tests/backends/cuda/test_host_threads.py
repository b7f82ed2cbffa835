"""The stand-in for a GPU must itself notice a missing barrier."""

import subprocess

import pytest
from host_threads import HEADER

PASS_ON = """
void run(int distance) {
    int* const values = (int*)host::shared;
    values[threadIdx.x] = 1;
    BARRIER;
    values[64 + threadIdx.x] = values[threadIdx.x ^ distance];
}
int main(int, char** words) {
    const int distance = atoi(words[1]);
    host::launch(run, &distance, 1, 64, 512, 1);
}
"""


@pytest.mark.parametrize(
    ("barrier", "racing"),
    [("__ballot_sync(~0u, true)", [1, 32]), ("__syncwarp()", [32]), ("__syncthreads()", [])],
)
def test_races_are_reported_within_and_between_warps(barrier, racing, tmp_path):
    program = str(tmp_path / "program")
    command = ["g++", "-std=c++17", "-w", "-fsanitize=thread", "-x", "c++", "-", "-o", program]
    subprocess.run(
        command, input=HEADER + PASS_ON.replace("BARRIER", barrier), text=True, check=True
    )
    for distance in 1, 32:
        done = subprocess.run([program, str(distance)], capture_output=True, text=True)
        assert ("data race" in done.stderr) == bool(done.returncode) == (distance in racing)
