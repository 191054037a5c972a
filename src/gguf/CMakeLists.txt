quern_room(gguf USES quant)
