quern_test(tokenizer USES text hub)
