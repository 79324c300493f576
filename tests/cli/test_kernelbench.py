"""KernelBench's problems and solutions, as a pair of files and as two folders."""

import json

import pytest

pytestmark = pytest.mark.slow

PROBLEM = """
import torch
class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = torch.nn.Linear(width, width)
    def forward(self, x):
        return {}
def get_inputs():
    return [torch.rand(4, 8)]
def get_init_inputs():
    return [8]
"""
SOLUTION = """
import torch
class ModelNew(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.b = torch.nn.Parameter(torch.zeros(width))
        self.w = torch.nn.Parameter(torch.ones(width, width))
    def forward(self, x):
        return {}
"""
RELU = PROBLEM.format("self.linear(x.relu())")
RIGHT, WRONG = (SOLUTION.format(f"torch.addmm(self.b, {x}, self.w.T)") for x in ("x.clamp(min=0)", "x"))


def test_a_solution_that_is_right_only_on_the_problems_inputs_fails(command, tmp_path):
    (tmp_path / "problem.py").write_text(RELU)
    (tmp_path / "solution.py").write_text(WRONG)
    arguments = "check", "problem.py", "--impl", "solution.py", "--jobs", "1"
    assert command(*arguments, "--no-vary").returncode == 0
    done = command(*arguments)
    assert done.returncode == 1 and "x is negative" in done.stdout and "not confirmed" not in done.stdout
    assert "the solution of problem.py still calls PyTorch's addmm" in done.stdout


def test_two_folders_give_a_row_for_each_problem(command, tmp_path):
    pairs = {
        "1_right.py": (RELU, b"\xef\xbb\xbf" + RIGHT.replace("\n", "\r\n").encode()),
        "2_wrong.py": (RELU, WRONG.encode()),
        "3_broken.py": (RELU, b"class ModelNew(:"),
        "10_flat.py": (PROBLEM.format("x.softmax(1).sum(1)"), SOLUTION.format("torch.ones(len(x))").encode()),
        "11_missing.py": (RELU, None),
    }
    for folder in ("problems", "solutions"):
        (tmp_path / folder).mkdir()
    for name, (problem, solution) in pairs.items():
        (tmp_path / "problems" / name).write_text(problem)
        if solution:
            (tmp_path / "solutions" / name.upper()).write_bytes(solution)
    done = command("check", "problems", "--impl", "solutions", "--no-shrink", "--bench", "--json", "--out", "run")
    rows = json.loads(done.stdout)["pairs"]
    assert done.returncode == 1 and [row["problem"] for row in rows] == list(pairs)
    assert [row["status"] for row in rows] == ["pass", "fail", "unsupported", "pass", "unsupported"]
    assert rows[0]["speedup"] > 0 and rows[1]["findings"] and rows[1]["speedup"] is None
    assert "SyntaxError" in rows[2]["notes"][0] and "There is no file" in rows[4]["notes"][0]
    assert any("hardly depends on its input" in note for note in rows[3]["notes"])
    assert "2_wrong.py" in done.stderr.partition("verdict")[2]
    assert command("check", "--out", "run", "--resume").returncode == 1


def test_a_file_beside_a_folder_is_refused(command, tmp_path):
    (tmp_path / "problem.py").write_text(RELU)
    done = command("check", "problem.py", "--impl", ".")
    assert done.returncode == 2 and "two files or two folders" in done.stderr
