import torch


def test_two_ranks_hold_one_graph_and_compute_what_one_rank_would(run_ranks, tiny, tmp_path):
    for world in (1, 2):
        run_ranks(world, "tests/training/steps_on_ranks.py", tmp_path, *tiny)
    alone, first, second = (torch.load(tmp_path / f"{name}.pt") for name in ("0-of-1", "0-of-2", "1-of-2"))

    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, alone, rtol=1e-5, atol=1e-5)
    state = first["ltc"][-1]["state"]
    assert state["head.graph.seen"][:8].tolist() == [True, True, True, False] * 2
    assert (state["head.graph.edge_weights"][:, 1:] > 0.01).any()
    assert all(gradient.abs().max() > 1e-4 for gradient in first["ltc"][-1]["gradients"].values())
