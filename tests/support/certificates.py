"""Certificates for servers and clients of the tests' own."""

import subprocess


def certificate(folder, name, names=None, ca=None):
    cert, key = folder / f"{name}.crt", folder / f"{name}.key"
    argv = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    argv += ["-subj", f"/CN={name}", "-out", cert, "-keyout", key]
    if ca:
        argv += ["-CA", ca[0], "-CAkey", ca[1], "-addext", f"subjectAltName={names}"]
        argv += ["-addext", "basicConstraints=CA:FALSE"]
    else:
        argv += ["-addext", "keyUsage=keyCertSign"]
    subprocess.run(argv, check=True, capture_output=True)
    return cert, key
