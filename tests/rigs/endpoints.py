"""EndpointSlices, as Kubernetes' controller writes them."""


def endpoint(number, zone=None, pod=None, **conditions):
    return {
        "addresses": [f"10.77.0.{number}"],
        "conditions": conditions,
        "targetRef": {"kind": "Pod", "namespace": "team", "name": pod or f"pod-{number}"},
    } | ({"zone": zone} if zone else {})


def endpoint_slice(name, endpoints, service="peers", ports=(8470,), headless=True):
    labels = {"kubernetes.io/service-name": service}
    labels |= {"service.kubernetes.io/headless": ""} if headless else {}
    return {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": name, "labels": labels},
        "addressType": "IPv4",
        "ports": [{"name": f"port-{port}", "port": port} for port in ports],
        "endpoints": endpoints,
    }
