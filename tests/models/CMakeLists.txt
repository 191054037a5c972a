quern_test(models USES models)
