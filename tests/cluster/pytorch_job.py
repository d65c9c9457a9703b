"""Trains with dropout, and resumes from its newest checkpoint: FOLDER CS_IP [STEP TO DIE AT]."""

import json
import os
import signal
import sys
from pathlib import Path

import torch

import estimator_api.pytorch as cstorch

folder, cs_ip, *last = Path(sys.argv[1]), *sys.argv[2:]


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return {"x": torch.arange(5.0).add(index).sin(), "task": int(os.getenv("CSRUN_TASK", 0))}


torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(5, 9), torch.nn.Dropout(), torch.nn.Linear(9, 5))
compiled = cstorch.compile(model, cstorch.backend("CSX", folder, cs_ip=cs_ip, target="24x24"))
optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
loader = cstorch.utils.data.DataLoader(torch.utils.data.DataLoader, Samples(), 4, shuffle=True)
plain = cstorch.utils.data.DataLoader(lambda: [torch.tensor([at]) for at in range(3)])
parts, done, readers = [model, optimizer, loader], 0, set()
if saved := sorted(folder.glob("*.mdl")):
    done, *states = cstorch.load(saved[-1])
    for part, state in zip(parts, states):
        part.load_state_dict(state)


@cstorch.trace
def step(x):
    (compiled(x) - x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


@cstorch.checkpoint_closure
def save(count):
    cstorch.save([count, *(part.state_dict() for part in parts)], folder / f"{count:03}.mdl")


for count, batch in enumerate(cstorch.utils.data.DataExecutor(loader, 12 - done, 3), done + 1):
    step(batch["x"])
    save(count)
    readers.update(batch["task"].tolist())
    if last == [str(count)]:
        os.kill(os.getpid(), signal.SIGKILL)

found = {
    "weights": [x.tolist() for x in model.parameters()],
    "readers": sorted(readers),
    "plain": [batch.item() for batch in cstorch.utils.data.DataExecutor(plain, 4)],
}
(folder / "found.json").write_text(json.dumps(found))
