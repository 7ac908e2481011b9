package clients

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"k8s.io/client-go/rest"
)

var headersThatMatter = []string{
	"Content-Type", "Content-Encoding", "Content-Range", "Location", "Upgrade",
	"Sec-Websocket-Protocol", "X-Stream-Protocol-Version", "X-Accepted-Stream-Protocol-Versions",
}

type request struct {
	method, path string
	header       http.Header
	// The name of a certificate in the lab's PKI folder, or "none". The default is the administrator's.
	certificate string
	http1       bool
	// The body describes the node, so only its form is compared.
	aboutNode bool
	// How long to read a body that should stay open.
	patience time.Duration
}

func labFile(name string) string { return filepath.Join(os.Getenv("PKI"), name) }

func (side twin) tls(certificate string) *tls.Config {
	config := must(rest.TLSConfigFor(side.apiServer))
	config.RootCAs = config.RootCAs.Clone()
	config.RootCAs.AppendCertsFromPEM(must(os.ReadFile(labFile("server-ca.crt"))))
	if certificate != "" {
		var pair tls.Certificate
		if certificate != "none" {
			pair = must(tls.LoadX509KeyPair(labFile(certificate+".crt"), labFile(certificate+".key")))
		}
		// Go would withhold a certificate from a CA that the server does not name.
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &pair, nil }
	}
	return config
}

func (it request) send(side twin) outcome {
	transport := &http.Transport{TLSClientConfig: side.tls(it.certificate), ForceAttemptHTTP2: !it.http1, DisableCompression: true}
	defer transport.CloseIdleConnections()
	ctx, cancel := context.WithTimeout(context.Background(), cmp.Or(it.patience, 20*time.Second))
	defer cancel()
	sent := must(http.NewRequestWithContext(ctx, it.method, side.url(it.path), nil))
	maps.Copy(sent.Header, it.header)
	response, err := transport.RoundTrip(sent)
	if err != nil {
		return outcome{Ending: err.Error()}
	}
	defer response.Body.Close()
	seen := headOf(response)
	if response.StatusCode == http.StatusSwitchingProtocols {
		return seen
	}
	body, err := io.ReadAll(response.Body)
	seen.Body, seen.Ending = string(body), "complete"
	if errors.Is(err, context.DeadlineExceeded) {
		seen.Ending = "still open"
	} else if err != nil {
		seen.Ending = "cut"
	}
	if it.aboutNode && response.StatusCode < 300 {
		seen.Body = formOf(body)
	}
	return seen
}

func headOf(response *http.Response) outcome {
	headers := response.Proto
	for _, name := range headersThatMatter {
		if values := response.Header.Values(name); values != nil {
			headers += fmt.Sprint(" ", name, values)
		}
	}
	return outcome{Status: response.StatusCode, Headers: headers}
}

func formOf(body []byte) string {
	var object map[string]any
	switch {
	case json.Unmarshal(body, &object) == nil:
		return fmt.Sprint("an object with ", slices.Sorted(maps.Keys(object)))
	case strings.HasPrefix(string(body), "\x1f\x8b"):
		return "gzip"
	case strings.HasPrefix(string(body), "# HELP"):
		return "metrics"
	}
	return fmt.Sprint("empty: ", len(body) == 0)
}

// overBothVersions makes a probe for HTTP/2 and one for HTTP/1.1.
func (it request) overBothVersions(note string, simulated bool, stands difference) []probe {
	older := it
	older.http1 = true
	name := strings.TrimSpace(fmt.Sprintf("%s %.100s %s", it.method, it.path, note))
	return []probe{{name + " over HTTP/2", it.send, simulated, stands}, {name + " over HTTP/1.1", older.send, simulated, stands}}
}
