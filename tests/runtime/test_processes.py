"""Threads, streams, forks and reloads, each case in a new process."""

import pytest
import torch

from support.projects import ROOT, run_python


def printed(code, **options):
    done = run_python(code, path=[ROOT / "generated"], timeout=600, **options)
    return done.stdout.splitlines()


def test_threads_make_their_first_calls_at_once_each_on_its_stream(device):
    code = f"""
        import contextlib, threading, torch, opforge_ops
        from concurrent.futures import ThreadPoolExecutor

        def run(ops, x, index):
            x = x.clone().requires_grad_()
            picked = ops.gather(x, 0, index[:, None].expand(-1, 8))
            y = ops.remainder(ops.index_add(x, 0, index, picked), 7)
            return y, *torch.autograd.grad(ops.stack([y, x]).sum(), x)

        def work(seed):
            generator = torch.Generator().manual_seed(seed)
            x = torch.randint(9, (300, 8), generator=generator).float()
            index = torch.randint(300, (20_000,), generator=generator)
            expected = run(torch, x, index)
            stream = {device == "cuda"} and torch.cuda.stream(torch.cuda.Stream())
            with stream or contextlib.nullcontext():
                x, index = x.to("{device}"), index.to("{device}")
                start.wait()
                found = [run(opforge_ops, x, index) for _ in range(10)]
                return all(a.cpu().equal(b) for f in found for a, b in zip(f, expected))

        start = threading.Barrier(4)
        with ThreadPoolExecutor(4) as pool:
            print(*pool.map(work, range(4)))
        opforge_ops.synchronize()
    """
    assert printed(code) == ["True True True True"]


def test_a_call_may_outlast_the_override_that_it_began_in():
    code = """
        import torch, opforge_ops
        x = torch.tensor([1.0, 2, 4]).to(torch.float8_e5m2).requires_grad_()
        block = opforge_ops.override()
        block.__enter__()

        def pack(tensor):  # Within our call, which then refuses the dtype.
            block.__exit__(None, None, None)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            print(x.index_select(0, torch.tensor([2, 0])).float().tolist())
    """
    # glibc then overwrites what is freed.
    tunables = "glibc.malloc.tcache_count=0:glibc.malloc.perturb=165"
    assert printed(code, env={"GLIBC_TUNABLES": tunables}) == ["[4.0, 1.0]"]


def test_a_forked_worker_runs_ops_after_its_parent_has_used_threads():
    code = """
        import torch, opforge_ops
        x = torch.arange(1 << 20)

        def is_right(_):
            return opforge_ops.remainder(x, 7).equal(x % 7)

        print(is_right(0))
        print(*torch.utils.data.DataLoader(
            [0], collate_fn=is_right, num_workers=1, multiprocessing_context="fork"
        ))
    """
    assert printed(code) == ["True", "True"]


def test_a_reloaded_package_still_works():
    code = """
        import importlib, torch, opforge_ops
        importlib.reload(opforge_ops)
        print(opforge_ops.bincount(torch.tensor([2, 0, 2])).tolist())
    """
    assert printed(code) == ["[1, 0, 2]"]


def test_a_forked_child_does_not_inherit_a_fault(cuda):
    code = """
        import os, torch, opforge_ops
        x = torch.tensor([7], device="cuda")
        opforge_ops.remainder(x, x - 7)
        torch.cuda.synchronize()
        if os.fork() == 0:
            try:
                print(opforge_ops.remainder(torch.tensor([7]), 4).item(), flush=True)
            finally:
                os._exit(0)
        os.wait()
        try:
            opforge_ops.synchronize()
        except RuntimeError as error:
            print("ZeroDivisionError" in str(error))
    """
    assert printed(code) == ["3", "True"]


def test_an_earlier_fault_waits_until_a_capture_has_ended(cuda):
    code = """
        import torch, opforge_ops
        x = torch.tensor([7], device="cuda")
        opforge_ops.remainder(x, x - 7)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # It synchronises first.
            y = opforge_ops.remainder(x, 4)
        try:
            opforge_ops.remainder(x, 4)
        except RuntimeError as error:
            print("ZeroDivisionError" in str(error))
        graph.replay()
        opforge_ops.synchronize()
        print(y.item())
    """
    assert printed(code) == ["True", "3"]


def test_an_override_that_runs_out_of_memory_does_not_turn_to_torch(cuda):
    code = """
        import torch, opforge_ops
        index = torch.randint(1 << 18, (1 << 25,), device="cuda")
        x, source = (torch.ones(n, 1, device="cuda") for n in (1 << 18, 1 << 25))
        # Room for the result and for torch's atomics, but not for a sorted index.
        allowed = torch.cuda.memory_reserved() + (24 << 20)
        _, total = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(allowed / total)

        def fits(call):
            try:
                call(x, 0, index, source)
            except torch.OutOfMemoryError:
                return False
            return True

        print(fits(torch.index_add))
        ours = fits(opforge_ops.index_add)
        with opforge_ops.override():
            print(ours, fits(torch.index_add))
    """
    assert printed(code) == ["True", "False False"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="this needs two GPUs")
def test_a_call_on_another_device_runs_and_reports_there():
    code = """
        import torch, opforge_ops
        x = torch.tensor([5, 6, 7], device="cuda:1")
        y = opforge_ops.index_select(x, 0, x - 5)
        print(y.device, y.tolist(), torch.cuda.current_device())
        opforge_ops.index_select(x, 0, x)
        try:
            opforge_ops.synchronize()
        except RuntimeError as error:
            print("out of range" in str(error))
    """
    assert printed(code) == ["cuda:1 [5, 6, 7] 0", "True"]
