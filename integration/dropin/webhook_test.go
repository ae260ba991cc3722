package dropin

import (
	"encoding/json"
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	apiextensionsv1 "k8s.io/apiextensions-api/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
)

// webhook converts crates, whose spec.size in v1 is spec.volume in v2.
type webhook struct {
	*httptest.Server
	calls atomic.Int64
}

func startWebhook(t *testing.T) *webhook {
	w := &webhook{}
	w.Server = httptest.NewTLSServer(http.HandlerFunc(func(out http.ResponseWriter, req *http.Request) {
		w.calls.Add(1)
		var review apiextensionsv1.ConversionReview
		err := json.NewDecoder(req.Body).Decode(&review)
		if err == nil {
			review.Response, err = convertCrates(review.Request)
		}
		if err != nil {
			http.Error(out, err.Error(), http.StatusBadRequest)
			return
		}
		out.Header().Set("Content-Type", runtime.ContentTypeJSON)
		_ = json.NewEncoder(out).Encode(review) // the server reports a broken answer
	}))
	t.Cleanup(w.Close)
	return w
}

func convertCrates(request *apiextensionsv1.ConversionRequest) (*apiextensionsv1.ConversionResponse, error) {
	response := &apiextensionsv1.ConversionResponse{UID: request.UID, Result: metav1.Status{Status: metav1.StatusSuccess}}
	from, to := "size", "volume"
	if request.DesiredAPIVersion == crateGroup+"/v1" {
		from, to = to, from
	}
	for _, raw := range request.Objects {
		crate := &unstructured.Unstructured{}
		if err := crate.UnmarshalJSON(raw.Raw); err != nil {
			return nil, err
		}
		crate.SetAPIVersion(request.DesiredAPIVersion)
		if spec, _ := crate.Object["spec"].(map[string]any); spec[from] != nil {
			spec[to] = spec[from]
			delete(spec, from)
		}
		response.ConvertedObjects = append(response.ConvertedObjects, runtime.RawExtension{Object: crate})
	}
	return response, nil
}

func (w *webhook) caBundle() []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: w.Certificate().Raw})
}
