"""Exits when EC2 gives this instance its two-minute interruption notice. The argument is the metadata service's URL."""

import sys
import time

import requests

POLL_INTERVAL_SECONDS = 2


def has_interruption_notice(service_url: str) -> bool:
    ttl_header = {"X-aws-ec2-metadata-token-ttl-seconds": "60"}
    try:
        token = requests.put(f"{service_url}/latest/api/token", headers=ttl_header, timeout=2).text
        notice_url = f"{service_url}/latest/meta-data/spot/instance-action"  # 404 until there is a notice
        return requests.get(notice_url, headers={"X-aws-ec2-metadata-token": token}, timeout=2).ok
    except requests.RequestException as error:
        print(error, file=sys.stderr)
        return False


if __name__ == "__main__":
    while not has_interruption_notice(sys.argv[1]):
        time.sleep(POLL_INTERVAL_SECONDS)
