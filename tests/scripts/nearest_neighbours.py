import numpy as np
import torch
import torch.nn.functional as F

rng = np.random.default_rng(0)
documents = F.normalize(torch.from_numpy(rng.standard_normal((4096, 384), np.float32)).cuda().half())
queries = F.normalize(torch.tensor(rng.standard_normal((8, 384)), dtype=torch.float16, device="cuda"))
scores, indices = (queries @ documents.T).topk(3)
for score, index in zip(scores.tolist(), indices.cpu().numpy(), strict=True):
    print(index, score)

centres = documents[torch.arange(8)]
for _ in range(3):
    nearest = (documents @ centres.T).argmax(1)
    centres = F.normalize(torch.stack([documents[nearest == each].float().mean(0) for each in range(8)])).half()
print(nearest.bincount(), centres[0, :4])
