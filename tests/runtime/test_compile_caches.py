"""torch.compile's caches serve only the build of a library that filled them."""

import json
import shutil

from opforge import compiling, project
from support.projects import BUILT, ROOT, load_library, run_python

COMPILE = """
    import json, torch, calls
    from concurrent.futures import ThreadPoolExecutor
    from torch._dynamo.utils import counters

    def run():
        torch.compiler.config.cache_key_tag = "the user's"
        x = torch.tensor([[1.0, 2], [3, 4]], requires_grad=True)
        y = torch.compile(lambda x: calls.edited(x), fullgraph=True)(x)
        y.backward(torch.eye(2))
        hits = counters["aot_autograd"]["autograd_cache_hit"]
        print(json.dumps([y.tolist(), x.grad.tolist(), hits]))

    ThreadPoolExecutor().submit(run).result()
"""


def test_an_edit_reaches_compiled_code_and_no_edit_is_a_hit(tmp_path):
    load_library("calls")
    folder = shutil.copytree(BUILT / "calls", tmp_path / "calls")
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}

    def compiled():
        done = run_python(COMPILE, path=[folder / "generated"], env=env)
        return json.loads(done.stdout)

    square, same = [[7, 10], [15, 22]], [[1, 2], [3, 4]]
    assert compiled() == [square, same, 0]
    assert compiled() == [square, same, 1]

    for file in (folder / "ops.yaml", folder / "derivatives.yaml"):
        file.write_text(file.read_text().replace("@ self", "@ self.t()"))
    package, changes = project.generate(folder)
    changes.apply()
    with compiling.compiler() as compile_package:
        compile_package(package)
    assert compiled() == [[[5, 11], [11, 25]], [[1, 3], [2, 4]], 0]


def tags(libraries):
    """The tag after the libraries are loaded, and then as the user changes it."""
    code = f"""
        import runpy, sys, torch
        from concurrent.futures import ThreadPoolExecutor

        config = torch.compiler.config
        for library in {libraries}:
            module = runpy.run_path({str(ROOT / "templates/runtime/caching.py")!r})
            module["tag_compile_caches"](*library)
        assert not {{"torch._dynamo", "torch._inductor"}} & set(sys.modules)
        print(ThreadPoolExecutor().submit(lambda: config.cache_key_tag).result())
        config.cache_key_tag = "set"
        with config.patch(cache_key_tag="patched"):
            print(config.cache_key_tag)
        print(config.cache_key_tag)
    """
    env = {"TORCH_COMPILE_CACHE_KEY_TAG": "exported"}
    return run_python(code, env=env).stdout.split()


def test_the_tag_has_the_users_and_every_librarys_part_in_any_order():
    found = tags([("a", "1"), ("b", "1")])
    ours = found[0].removeprefix("exported")
    assert found == [f"{users}{ours}" for users in ("exported", "patched", "set")]
    assert tags([("b", "1"), ("a", "1")]) == found
    assert set(tags([("a", "2"), ("b", "1")])).isdisjoint(found)
