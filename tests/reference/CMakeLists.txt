quern_test(reference USES reference conformance)
