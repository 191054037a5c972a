quern_test(jinja USES text)
