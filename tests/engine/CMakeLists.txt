quern_test(engine USES engine)
