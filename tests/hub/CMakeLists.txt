quern_test(hub USES hub)
