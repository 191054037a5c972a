quern_test(quant USES quant)
