"""Packages the generator, beside its library opforge_ops."""

import runpy

from setuptools import find_packages, setup

arguments = runpy.run_path("generated/opforge_ops/_runtime/shipping.py")["arguments"]()
arguments["packages"] += [*find_packages("codegen"), "opforge.templates"]
arguments["package_dir"] |= {
    "opforge": "codegen/opforge",
    "opforge.templates": "templates",
}
arguments["package_data"] |= {
    "opforge": ["py.typed"],
    "opforge.frontend": ["*.txt"],
    "opforge.templates": ["*/*.jinja", "runtime/*.py", "runtime/**/*"],
}
setup(**arguments)
