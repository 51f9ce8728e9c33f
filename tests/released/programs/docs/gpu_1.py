LLM("model.gguf", device="opencl", n_gpu_layers=20)
