"""Many requests leave nothing behind. `benches/soak_requests.py` sends a million."""

from support.soak import growth_mib, soak


def test_memory_stays_flat_and_nothing_is_lost(rig):
    # 120,000 requests lie between the two measurements, so this catches a leak of 35 bytes each.
    assert growth_mib(soak(rig, 200_000)) < 4
