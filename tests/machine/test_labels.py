"""What a machine is called never changes what it does."""

import pytest

import simspt

HALO = "model:halo,ranks=4,size=32KiB"
NAMES = ["ideal", "estimated", "nominal", "LogGOPS L=1", "plain"]


@pytest.mark.parametrize("preset", ["ideal", "ethernet-1g"])
@pytest.mark.parametrize("role", [{"loggops": "O=50"}, {"set": {"ranks_per_node": 2}}])
def test_a_machine_file_predicts_the_same_under_any_name(tmp_path, preset, role):
    results = []
    for name in NAMES:
        (path := tmp_path / f"{name}.toml").write_text(f'base = "{preset}"')
        machines = {"machine" if "loggops" in role else "source_machine": path}
        result = simspt.predict(HALO, **machines, **role)
        results.append((result.predicted_s, result.warnings))
    assert results == [results[-1]] * len(NAMES)


def test_messages_cost_no_processor_time_only_where_they_are_free():
    def seconds(machine, per_byte):
        return simspt.predict(HALO, loggops=f"O={per_byte}", machine=machine).predicted_s

    assert seconds("ideal", 50) == seconds("ideal", 0)
    assert seconds("ethernet-1g", 50) > seconds("ethernet-1g", 0)


def test_a_machine_that_states_no_network_keeps_the_one_inside_nodes():
    source, target = simspt.Machine(base="archer2", ranks_per_node=4), simspt.Machine(cpu_speed=1)
    assert simspt.predict(HALO, source_machine=source, machine=target).effect_s == 0


def test_only_the_field_makes_a_machine_nominal():
    def is_nominal(**parameters):
        return simspt.machines(simspt.Machine(latency="1us", **parameters)).machines.nominal[0]

    assert is_nominal(nominal=True)
    assert not is_nominal(source="Nominal clock, measured network")
