package clients

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"net/url"
	"strings"
)

const (
	version4 = "v4.channel.k8s.io"
	execPath = "/exec/default/POD/main?"
	// This container runs cat, and its log is not compared.
	attachPath = "/attach/default/POD/echo?input=1&output=1"
)

var (
	spdyVersions      = []string{"channel.k8s.io", "v2.channel.k8s.io", "v3.channel.k8s.io", version4, "v5.channel.k8s.io " + version4, "unknown", ""}
	webSocketVersions = []string{"channel.k8s.io", "base64.channel.k8s.io", version4, "v4.base64.channel.k8s.io", "v5.channel.k8s.io", "v5.channel.k8s.io " + version4, "unknown", ""}
	// The API server's names for a kubelet's paths and options.
	viaAPIServer = strings.NewReplacer(
		execPath, podPath+"/exec?container=main&", "/attach/default/POD/echo?", podPath+"/attach?container=echo&",
		"/portForward/default/POD?port=", podPath+"/portforward?ports=", "input=", "stdin=", "output=", "stdout=", "error=", "stderr=")
)

func shell(script string) string {
	return execPath + url.Values{"command": {"sh", "-c", script}}.Encode()
}

func upgradeProbes() (probes []probe) {
	add := func(name string, send func(twin) outcome, simulated bool, stands difference) {
		probes = append(probes, probe{fmt.Sprintf("%.160s", name), send, simulated, stands})
	}
	commands := []struct{ path, input string }{
		{shell("echo out; echo err >&2") + "&output=1&error=1", ""},
		{shell("exit 3") + "&output=1&error=1", ""},
		{shell("head -n 1; sleep 0.1") + "&input=1&output=1&error=1", "typed\n"},
		{execPath + "command=absent&output=1&error=1", ""},
		{attachPath, "attached\n"},
	}
	for _, direct := range commands {
		for _, path := range []string{direct.path, viaAPIServer.Replace(direct.path)} {
			plainest := strings.Contains(path, "exit+3")
			for _, version := range spdyVersions {
				add("SPDY ("+version+") "+path, spdyStream{path, version, direct.input}.send, plainest && version == version4, same)
			}
			for _, version := range webSocketVersions {
				it := webSocket{path: path, protocols: version}
				if direct.input != "" {
					it.input = []string{"\x00" + direct.input}
				}
				if direct.path == attachPath {
					it.until = direct.input
				}
				add("WebSocket ("+version+") "+path, it.send, plainest && version == version4, same)
			}
		}
	}

	for _, path := range []string{
		"/exec/default/POD/UID/main?command=true&output=1&error=1", "/exec/default/POD/absent?command=true&output=1",
		"/exec/default/POD/ended?command=true&output=1", "/exec/default/missing/main?command=true&output=1",
		execPath + "command=true", execPath + "output=1&error=1", execPath + "command=echo&command=%0aé+%26&output=1&error=1",
		execPath + "output=1&error=1&command=echo&command=" + strings.Repeat("x", 70_000),
	} {
		ways := []string{path}
		if strings.HasPrefix(path, execPath) {
			ways = append(ways, viaAPIServer.Replace(path))
		}
		for _, path := range ways {
			add("SPDY "+path, spdyStream{path, version4, ""}.send, strings.Contains(path, "missing"), same)
			add("WebSocket "+path, webSocket{path: path, protocols: version4}.send, strings.Contains(path, "missing"), same)
		}
	}
	tooLong := execPath + "output=1&error=1&command=true" + strings.Repeat("&command="+strings.Repeat("x", 100_000), 6)
	add("600 kB of arguments", spdyStream{tooLong, version4, ""}.send, true, difference{"A request head over 512 KiB", 431})
	for _, version := range spdyVersions {
		add("SPDY ("+version+") with a terminal", spdyStream{shell("sleep 0.2; test -t 1 && echo terminal; sleep 0.2") + "&output=1&tty=1", version, ""}.send, false, same)
	}
	for _, version := range webSocketVersions {
		path, input := shell("read line; stty size; sleep 0.2")+"&input=1&output=1&tty=1", []string{"\x04" + `{"Width":99,"Height":33}`, "\x00\n"}
		add("WebSocket ("+version+") with a resized terminal", webSocket{path: path, protocols: version, input: input}.send, false, same)
	}

	for _, port := range []int{8080, 9} {
		for _, way := range [][2]string{{"spdy", "/portForward/default/POD"}, {"spdy", "/portForward/default/POD/UID"}, {"spdy", podPath + "/portforward"}, {"websocket", podPath + "/portforward"}} {
			add(fmt.Sprint("port-forward ", way, port), func(side twin) outcome {
				return outcome{Status: http.StatusSwitchingProtocols, Body: pageThrough(side.restConfig(), way[0], must(url.Parse(side.url(way[1]))), port)}
			}, false, same)
		}
	}
	for _, version := range []string{"", version4, "v4.base64.channel.k8s.io", "unknown"} {
		for _, direct := range []string{"/portForward/default/POD?port=8081", "/portForward/default/POD?port=x"} {
			for _, path := range []string{direct, viaAPIServer.Replace(direct)} {
				add("WebSocket ("+version+") "+path, webSocket{path: path, protocols: version, input: []string{"\x00sent"}, until: "sent"}.send, false, same)
			}
		}
	}

	exit := shell("exit 3") + "&output=1"
	for _, account := range []string{"operator", "nobody"} {
		asProtocol := "base64url.bearer.authorization.k8s.io." + base64.RawURLEncoding.EncodeToString([]byte(token(account)))
		add("the token of "+account+" as a subprotocol", webSocket{path: exit, protocols: version4 + " " + asProtocol, certificate: "none"}.send, true, same)
	}
	add("exec with get alone", webSocket{path: exit, protocols: version4, certificate: "proxy"}.send, true, difference{"Exec, attach or port-forward with only `get`", 403})
	for _, header := range []http.Header{
		{"Connection": {"Upgrade"}, "Upgrade": {"other"}, "X-Stream-Protocol-Version": {version4}},
		{"Connection": {"keep-alive, upgrade"}, "Upgrade": {"spdy/3.1"}, "X-Stream-Protocol-Version": {"unknown, " + version4}},
		{"Connection": {"Upgrade"}, "Upgrade": {"websocket"}},
		{"Connection": {"Upgrade"}, "Upgrade": {"websocket"}, "Sec-Websocket-Version": {"8"}, "Sec-Websocket-Key": {"dGhlIHNhbXBsZSBub25jZQ=="}},
	} {
		add(fmt.Sprint("an upgrade with ", header), request{method: "GET", path: exit, header: header, http1: true}.send, false, same)
	}
	halfAsked := request{method: "GET", path: exit, header: http.Header{"Upgrade": {"SPDY/3.1"}, "X-Stream-Protocol-Version": {version4}}, http1: true}
	add("an upgrade without Connection", halfAsked.send, true, difference{noUpgrade, 101})
	return probes
}
