quern_test(base USES base)
