import copy
import io

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(128, 512, device="cuda"), nn.LayerNorm(512), nn.GELU(), nn.Dropout(0.2), nn.Linear(512, 16, device="cuda")
)
model = model.cuda().half()
data = TensorDataset(torch.randint(-64, 64, (96, 128)) / 32, torch.randint(16, (96,)))

with torch.no_grad():
    for inputs, labels in DataLoader(data, batch_size=32, shuffle=True, pin_memory=True):
        inputs, labels = inputs.cuda(non_blocking=True).half(), labels.cuda(non_blocking=True)
        outputs = model(inputs)
        print(nn.functional.cross_entropy(outputs.float(), labels).item(), (outputs.argmax(1) == labels).sum().item())

file = io.BytesIO()
torch.save(model.state_dict(), file)
file.seek(0)
saved = torch.load(file)
twin = copy.deepcopy(model).eval()
twin.load_state_dict(saved)
print(saved["0.weight"].device, next(twin.parameters()).device, next(model.cpu().parameters()).device)
with torch.inference_mode():
    print(twin(inputs)[0].tolist())
