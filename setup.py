"""Map kernels/ and bench/ into the nlm package.

`kernels` is also the name of a Hugging Face package that transformers imports, so ours must never
be importable at top level. Packages are listed from the real folders, because an sdist does not
keep the links nlm/kernels and nlm/bench.
"""

from setuptools import find_packages, setup

MAPPED = {"nlm.kernels": "kernels", "nlm.bench": "bench"}
CHECKOUT_ONLY = ["gpu", "scripts"]  # of bench/

packages = ["nlm", *MAPPED]
packages += [
    f"nlm.{name}" for name in find_packages("nlm", exclude=[f"{path}*" for path in MAPPED.values()])
]
for package, folder in MAPPED.items():
    packages += [f"{package}.{name}" for name in find_packages(folder, exclude=CHECKOUT_ONLY)]

setup(
    packages=packages,
    package_dir={"nlm": "nlm", **MAPPED},
    package_data={"nlm": ["py.typed"], "nlm.kernels.runtime": ["tuned/*.json"]},
)
