import threading

import torch

torch.cuda.set_device(0)
torch.manual_seed(5)
side, start, end = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
x = torch.randn(512, 512, device="cuda", dtype=torch.bfloat16)
staging = torch.empty(512, dtype=torch.bfloat16, pin_memory=True)

start.record()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    print(torch.cuda.current_stream() == side)
    y = (x @ x).tanh().mean(0)
    x.record_stream(side)
    staging.copy_(y, non_blocking=True)
torch.cuda.current_stream().wait_stream(side)
end.record()
torch.cuda.synchronize()
print(start.elapsed_time(end) > 0, end.query(), staging.device, staging[:4].tolist())

worker = threading.Thread(target=lambda: print((x.float().sigmoid() + torch.rand(1, device="cuda")).sum()))
worker.start()
worker.join()
torch.cuda.empty_cache()
print(torch.cuda.current_device(), torch.cuda.get_device_properties(0).multi_processor_count)
