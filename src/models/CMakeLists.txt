quern_room(models USES plan gguf)
