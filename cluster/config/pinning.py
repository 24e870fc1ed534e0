"""Lets a client on a node's own machine trust exactly that node's certificate."""

import ssl


def trusting_only(certificate: str) -> ssl.SSLContext:
    """Returns a client's context that trusts this PEM certificate, under any name and whoever signed it."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(cadata=certificate)
    return context
