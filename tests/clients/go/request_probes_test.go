package clients

import (
	"net/http"
	"os"
	"strings"
	"time"
)

const (
	logsPath    = "/containerLogs/default/POD/main"
	podPath     = "/api/v1/namespaces/default/pods/POD"
	nodeProxy   = "/api/v1/nodes/NODE/proxy"
	neverServed = "`/run`, `/checkpoint` and `/debug`"
	otherMethod = "A method that a route has no use for"
	oddSpelling = "Another spelling of a path or a token"
	noUpgrade   = "Exec, attach or port-forward without a proper upgrade"
)

var same difference

func routeProbes() (probes []probe) {
	add := func(it request, simulated bool, stands difference) {
		probes = append(probes, it.overBothVersions(strings.Join(it.header.Values("Accept-Encoding"), ""), simulated, stands)...)
	}
	// A kubelet serves these whatever the method is.
	anyMethod := []string{
		"/metrics", "/metrics/cadvisor", "/metrics/probes", "/metrics/resource", "/metrics/slis",
		"/healthz", "/healthz/log", "/healthz/ping", "/healthz/syncloop", "/configz",
	}
	for index, path := range append(anyMethod, "/stats/summary", "/pods", "/runningpods/", "/logs/", logsPath) {
		aboutNode := !strings.HasPrefix(path, "/healthz") && path != logsPath
		add(request{method: "GET", path: path, aboutNode: aboutNode}, true, same)
		add(request{method: "GET", path: nodeProxy + path, aboutNode: aboutNode}, true, same)
		add(request{method: "HEAD", path: path}, false, same)
		for _, method := range []string{"POST", "PUT", "PATCH", "DELETE", "OPTIONS"} {
			if index < len(anyMethod) || (path == "/stats/summary" && method == "POST") {
				add(request{method: method, path: path, aboutNode: true}, true, difference{otherMethod, 405})
			} else {
				add(request{method: method, path: path}, true, same)
			}
		}
	}
	for _, path := range []string{"/exec/default/POD/main", "/attach/default/POD/main", "/portForward/default/POD"} {
		for _, method := range []string{"HEAD", "PUT", "DELETE"} {
			add(request{method: method, path: path}, method != "HEAD", same)
		}
		add(request{method: "POST", path: path + "?command=true&output=1"}, true, difference{noUpgrade, 400})
	}
	for _, path := range []string{"/metrics", "/metrics/cadvisor", "/stats/summary"} {
		add(request{method: "GET", path: path, header: http.Header{"Accept-Encoding": {"gzip"}}, aboutNode: true}, true, same)
	}
	protobuf := http.Header{"Accept": {"application/vnd.google.protobuf;proto=io.prometheus.client.MetricFamily;encoding=delimited"}}
	add(request{method: "GET", path: "/metrics/resource", header: protobuf, aboutNode: true}, true, same)
	for _, path := range []string{"/stats/summary?only_cpu_and_memory=true", "/healthz?verbose", "/healthz?exclude=log", "/pods/", "/stats/summary/"} {
		add(request{method: "GET", path: path, aboutNode: true}, true, same)
	}
	for _, path := range []string{"/logs/containers/twin.txt", "/logs/absent", "/logs/?query=kubelet"} {
		add(request{method: "GET", path: path}, false, same)
	}
	for _, header := range []http.Header{
		{"Range": {"bytes=1-3"}}, {"Range": {"bytes=900-"}}, {"Range": {"bytes=1-3"}, "If-Range": {"Sat, 01 Jan 2000 00:00:00 GMT"}},
		{"If-Modified-Since": {"Fri, 01 Jan 2100 00:00:00 GMT"}}, {"If-Unmodified-Since": {"Sat, 01 Jan 2000 00:00:00 GMT"}},
	} {
		add(request{method: "GET", path: "/logs/containers/twin.txt", header: header}, false, same)
	}
	add(request{method: "GET", path: "/logs/pods"}, false, same)
	for _, path := range []string{"/", "/spec", "/healthz/absent", "/metrics/absent", "/containerLogs/default/POD", "/exec/default/POD", "/flagz"} {
		add(request{method: "GET", path: path}, true, same)
	}
	for path, status := range map[string]int{"/metrics/": 200, "/healthz/": 200, "/runningpods": 200, "/logs": 200, "/stats": 404, "//pods": 404, "/metrics/../pods": 404, "/p%6fds": 404} {
		add(request{method: "GET", path: path, aboutNode: true}, true, difference{oddSpelling, status})
	}
	add(request{method: "GET", path: "/debug/pprof/"}, true, difference{neverServed, 403})
	add(request{method: "POST", path: "/run/default/POD/main?cmd=true"}, true, difference{neverServed, 403})
	add(request{method: "POST", path: "/checkpoint/default/POD/absent"}, true, difference{neverServed, 403})
	return probes
}

func logProbes() (probes []probe) {
	for _, query := range []string{
		"", "tailLines=2", "tailLines=0", "tailLines=-1", "tailLines=x", "limitBytes=3", "limitBytes=0", "timestamps=true",
		"sinceSeconds=86400", "sinceSeconds=0", "sinceTime=2100-01-01T00:00:00Z", "sinceTime=2000-01-01T00%3A00%3A00%2B02%3A00", "sinceTime=x",
		"sinceSeconds=5&sinceTime=2000-01-01T00:00:00Z", "previous=true", "follow=true", "follow=true&limitBytes=3",
		"stream=Stderr", "tail=1", "insecureSkipTLSVerifyBackend=true", "unknown=%ff%20+",
	} {
		for _, path := range []string{logsPath + "?", podPath + "/log?container=main&"} {
			it := request{method: "GET", path: path + query}
			if strings.HasPrefix(query, "follow") {
				it.patience = time.Second
			}
			probes = append(probes, it.overBothVersions("", query == "", same)...)
		}
	}
	for _, path := range []string{
		"/containerLogs/default/POD/ended", "/containerLogs/default/POD/ended?follow=true", podPath + "/log?container=ended&follow=true",
		"/containerLogs/default/POD/absent", "/containerLogs/default/missing/main", "/containerLogs/absent/POD/main", "/containerLogs/default/no_name/main",
	} {
		probes = append(probes, request{method: "GET", path: path}.overBothVersions("", strings.Contains(path, "missing"), same)...)
	}
	for _, protocol := range []string{"binary.k8s.io", "base64.binary.k8s.io"} {
		probes = append(probes, probe{"logs over " + protocol, webSocket{path: podPath + "/log?container=ended", protocols: protocol, plain: true}.send, true, same})
	}
	return probes
}

func token(account string) string {
	return strings.TrimSpace(string(must(os.ReadFile(labFile("../" + account + ".token")))))
}

// credentialProbes tries each certificate with each Authorization header. `scraper` may only read metrics.
func credentialProbes() (probes []probe) {
	authorizations := map[string][]string{
		"no token": nil, "a good token": {"Bearer " + token("scraper")}, "a token without rights": {"Bearer " + token("nobody")},
		"a bad token": {"Bearer nonsense"}, "an empty token": {"Bearer"}, "a lower-case scheme": {"bearer " + token("scraper")},
		"two spaces": {"Bearer  " + token("scraper")}, "a word after the token": {"Bearer " + token("scraper") + " more"},
		"two headers": {"Bearer nonsense", "Bearer " + token("scraper")}, "a password": {"Basic YTpi"},
	}
	for _, certificate := range []string{"none", "scraper", "nobody", "foreign", "expired", "for-servers", "nameless"} {
		for name, values := range authorizations {
			it := request{method: "GET", path: "/metrics/probes", certificate: certificate, header: http.Header{"Authorization": values}, aboutNode: true}
			stands := same
			if name == "two spaces" && certificate != "scraper" && certificate != "nobody" {
				stands = difference{oddSpelling, 200}
			}
			probes = append(probes, it.overBothVersions("with the certificate "+certificate+" and "+name, true, stands)...)
		}
	}
	impersonation := http.Header{"Impersonate-User": {"admin"}, "Impersonate-Group": {"system:masters"}, "X-Remote-Group": {"system:masters"}}
	probes = append(probes, request{method: "GET", path: "/pods", certificate: "nobody", header: impersonation}.overBothVersions("impersonating", true, same)...)
	// Each of these users has `get` on the subresource that it is named for.
	for _, user := range []string{"metrics", "stats", "log", "pods", "healthz", "configz", "proxy"} {
		for _, path := range []string{"/metrics/probes", "/stats/summary", "/logs/", "/pods", "/runningpods/", "/healthz", "/configz", logsPath} {
			probes = append(probes, probe{path + " with get on " + user, request{method: "GET", path: path, certificate: user, aboutNode: true}.send, true, same})
		}
	}
	unknown := request{method: "GET", path: "/absent", certificate: "none"}
	return append(probes, unknown.overBothVersions("anonymously", true, difference{"An unknown path without credentials", 401})...)
}
