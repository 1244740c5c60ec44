"""One rank of a gloo run, which prints all ranks' rows: ranks_script.py STORE MEETING_FILE RANK."""

import json
import sys

import torch
import torch.distributed as dist

import chunkflow

if __name__ == "__main__":
    store, meeting, rank = sys.argv[1:]
    batches = chunkflow.open_dataset(store).batches(167, shuffle=True).to_torch()
    dist.init_process_group("gloo", f"file://{meeting}", rank=int(rank), world_size=2)
    for options in ({}, {"num_workers": 2}, {"num_workers": 1, "multiprocessing_context": "spawn"}):
        rows, seen = [], [None, None]
        for batch in torch.utils.data.DataLoader(batches, batch_size=None, **options):
            dist.all_reduce(torch.ones(1))  # hangs unless both ranks take this step
            rows += batch["id"].tolist()
        dist.all_gather_object(seen, rows)
        print(json.dumps(seen))
    dist.destroy_process_group()
