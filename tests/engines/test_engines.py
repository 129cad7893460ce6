"""Runs the suites in tests/engines/drivers, each with a real Ray or Spark."""

import sys

import pytest

from jobs import PYTEST, environment, python, run

# Ray asks cloud metadata addresses when it starts, so it gets a network with only loopback.
ALONE = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "SPARK_LOCAL_IP": "127.0.0.1",
    "PYSPARK_PYTHON": sys.executable,
}


@pytest.mark.thorough
@pytest.mark.parametrize("engine", ["ray", "spark"])
def test_the_suite(engine, tmp_path):
    if run([*ALONE, "true"]).status:
        pytest.skip("needs the right to make a network namespace")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    env = environment(HOME=str(tmp_path), OMP_NUM_THREADS="1", **QUIET)
    suite = f"tests/engines/drivers/test_on_{engine}.py"
    run([*ALONE, sys.executable, *PYTEST, "-W", "default", suite], env).succeeded().passed_on(1)


@pytest.mark.parametrize(("engine", "package"), [("ray", "ray"), ("spark", "pyspark")])
def test_a_missing_engine_gives_the_install_command(engine, package):
    result = run(python(f"sys.modules[{package!r}] = None; import ringreduce.{engine}")).failed()
    assert f'pip install "ringreduce[{engine}]"' in result.stderr
