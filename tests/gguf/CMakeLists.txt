quern_test(gguf USES gguf)
