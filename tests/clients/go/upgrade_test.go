package clients

import (
	"bytes"
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/gorilla/websocket"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/client-go/transport/spdy"
)

type webSocket struct {
	path, protocols, certificate string
	// Each is sent as one message, whose first byte is its channel.
	input []string
	// Logs have no channels.
	plain bool
	// The client leaves once it has seen this text.
	until string
}

func (it webSocket) send(side twin) outcome {
	dialer := websocket.Dialer{TLSClientConfig: side.tls(it.certificate), Subprotocols: strings.Fields(it.protocols)}
	socket, response, err := dialer.Dial(strings.Replace(side.url(it.path), "https", "wss", 1), nil)
	if response == nil {
		return outcome{Ending: err.Error()}
	}
	seen := headOf(response)
	if err != nil {
		body, _ := io.ReadAll(response.Body)
		seen.Body = string(body)
		return seen
	}
	defer socket.Close()
	encoded := strings.Contains(socket.Subprotocol(), "base64.")
	for _, message := range it.input {
		// The runtime needs a moment to join the process's streams.
		time.Sleep(300 * time.Millisecond)
		if encoded {
			message = string(message[0]+'0') + base64.StdEncoding.EncodeToString([]byte(message[1:]))
		}
		socket.WriteMessage(websocket.BinaryMessage, []byte(message))
	}
	socket.SetReadDeadline(time.Now().Add(10 * time.Second))
	channels := map[byte]string{}
	for it.until == "" || !strings.Contains(seen.Body, it.until) {
		_, message, err := socket.ReadMessage()
		if err != nil {
			seen.Ending = err.Error()
			break
		}
		var channel byte
		if !it.plain {
			channel, message = message[0], message[1:]
		}
		if encoded {
			message = must(base64.StdEncoding.DecodeString(string(message)))
		}
		channels[channel] += string(message)
		seen.Body = fmt.Sprint(channels)
	}
	return seen
}

// restConfig is the administrator's, and trusts the kubelets' CA too.
func (side twin) restConfig() *rest.Config {
	config := rest.CopyConfig(side.apiServer)
	config.CAFile, config.CAData = labFile("server-ca.crt"), nil
	return config
}

// headKeeper remembers the answer to an upgrade, which client-go does not show.
type headKeeper struct {
	http.RoundTripper
	seen *outcome
}

func (it headKeeper) RoundTrip(sent *http.Request) (*http.Response, error) {
	response, err := it.RoundTripper.RoundTrip(sent)
	if err == nil {
		*it.seen = headOf(response)
	}
	return response, err
}

type spdyStream struct {
	path, version, input string
}

func (it spdyStream) executor(side twin, seen *outcome) remotecommand.Executor {
	transport, upgrader, err := spdy.RoundTripperFor(side.restConfig())
	keeper := headKeeper{must(transport, err), seen}
	return must(remotecommand.NewSPDYExecutorForProtocols(keeper, upgrader, "POST", must(url.Parse(side.url(it.path))), strings.Fields(it.version)...))
}

func (it spdyStream) send(side twin) (seen outcome) {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	if strings.Contains(it.path, "attach") {
		echo := echoOfAttach(ctx, it.executor(side, &seen))
		seen.Body = echo
		return seen
	}
	var stdout, stderr bytes.Buffer
	streams := remotecommand.StreamOptions{Stdout: &stdout, Tty: strings.Contains(it.path, "tty=1")}
	if !streams.Tty {
		streams.Stderr = &stderr
	}
	if it.input != "" {
		streams.Stdin = strings.NewReader(it.input)
	}
	ending := it.executor(side, &seen).StreamWithContext(ctx, streams)
	seen.Body, seen.Ending = fmt.Sprintf("%q %q", &stdout, &stderr), fmt.Sprint(ending)
	return seen
}
