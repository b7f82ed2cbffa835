"""Both back ends against Brian2's numpy target."""

import pytest
from brian2 import ms
from networks import NETWORKS
from oracles import BOTH, assert_matches_brian


@pytest.mark.parametrize("name", NETWORKS)
def test_network_matches_brian(name):
    net, _ = NETWORKS[name]()
    assert assert_matches_brian(net, 15 * ms, BOTH) > 0


@pytest.mark.parametrize("name", ["exact_current_lif", "mixed_delays", "clocks_and_events", "stdp"])
def test_network_that_has_run_goes_on_as_in_brian(name):
    net, _ = NETWORKS[name]()
    net.run(7.3 * ms, namespace={})
    assert assert_matches_brian(net, 9 * ms, BOTH) > 0
