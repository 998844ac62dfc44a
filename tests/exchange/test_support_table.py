import support_table


def test_page_is_current(jax, tf):
    assert support_table.PAGE.read_text() == support_table.current_page(), (
        "run tests/exchange/support_table.py"
    )
