"""Runs the suites in tests/engines/drivers, each with a real Ray or Spark."""

import pytest

from jobs import PYTEST, cluster_driver, python, run


@pytest.mark.thorough
@pytest.mark.parametrize("engine", ["ray", "spark"])
def test_the_suite(engine, tmp_path):
    driver, env = cluster_driver(tmp_path)
    suite = f"tests/engines/drivers/test_on_{engine}.py"
    run([*driver, *PYTEST, "-W", "default", suite], env).succeeded().passed_on(1)


@pytest.mark.parametrize(("engine", "package"), [("ray", "ray"), ("spark", "pyspark")])
def test_a_missing_engine_gives_the_install_command(engine, package):
    result = run(python(f"sys.modules[{package!r}] = None; import ringreduce.{engine}")).failed()
    assert f'pip install "ringreduce[{engine}]"' in result.stderr
